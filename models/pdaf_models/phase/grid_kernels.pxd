from pdaf_models.kernel_support cimport *
from libc.math cimport cbrt, erf, fabs, log, log1p, sqrt
