"""The CUDA back end, in Triton. Importing this package alone does not need Triton.

A program owns one row, group or term, or a slice of one. Only the counts of `sorted_l1` need atomics, and as
integers they are the same in any order. Of a chunk's kernels only the last writes to the logits, which a
failure to compile therefore leaves intact.
"""
