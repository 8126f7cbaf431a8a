"""Benchmarks beside the engines that users would pick instead."""
