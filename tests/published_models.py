"""The same as `tests.stock_models`."""

from tests.stock_models import STOCK, WITH_VIDEO, save_stock

__all__ = ["STOCK", "WITH_VIDEO", "save_stock"]
