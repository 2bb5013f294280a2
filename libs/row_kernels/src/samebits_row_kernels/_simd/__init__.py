"""What CPU kernels are written in: explicit vectors, a kernel decorator and a team of threads.

This package is shared with samebits-gdn-kernels, which pins this library's version. It is not for other users.
"""
