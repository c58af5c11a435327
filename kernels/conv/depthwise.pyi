from ortpy._kernels.conv.filters import Filter

LARGEST_GROUP: int
MAX_OUTER_TAPS: int

class Depthwise(Filter):
    overwrites_residual: bool
