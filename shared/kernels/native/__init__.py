"""8-bit kernels in C for x86 processors, and the code that builds and calls them."""
