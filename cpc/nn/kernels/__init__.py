"""CPU kernels for matrix products, convolutions and the GRU, where those of torch are slower."""
