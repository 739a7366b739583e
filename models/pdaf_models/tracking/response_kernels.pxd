from pdaf_models.kernel_support cimport *
from libc.math cimport exp, fabs, sqrt
