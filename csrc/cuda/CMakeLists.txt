add_library(bnext_cuda STATIC absent.cpp)
