"""Matrix products on the codes of a `QuantFormat`, with kernels that are compiled for each format.

Activations are rounded to int8, with one scale for each block of 32. A group's products are summed exactly, in
integers, so any dot-product instruction gives the same sum. The rest is FP32, in this order for every output:

    for each block, in ascending order:
        t = 0
        for each of its one or two groups:
            t = fma(sum((value - zero point) * x), scale, t)
            t = fma(sum(x), -min, t)
        total = fma(t, the activations' scale, total)

FP8 is the exception. Each weight is widened to bfloat16, and the product has the bits of a bfloat16 matrix.
"""
