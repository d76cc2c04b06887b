"""The runtime on a CPU, beside llama.cpp and transformers."""
