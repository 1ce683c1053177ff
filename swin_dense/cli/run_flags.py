from .flags import positive_int

__all__ = ["positive_int"]
