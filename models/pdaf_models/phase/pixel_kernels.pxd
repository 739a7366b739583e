from pdaf_models.kernel_support cimport *
from libc.math cimport atan2, cbrt, ceil, cos, erf, exp, fabs, floor, isfinite, log, sin, sqrt
