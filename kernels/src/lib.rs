//! The operations of a decoder, on CUDA and on the CPU.
