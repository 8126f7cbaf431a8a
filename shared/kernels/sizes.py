"""Round sizes up to a few, since a library prepares a kernel or a graph for each."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rounded_rows(count: int, multiple: int) -> int:
    """To one of four counts in each doubling, or to that multiple if it is coarser."""
    return count + -count % max(multiple, (1 << count.bit_length()) // 8)
