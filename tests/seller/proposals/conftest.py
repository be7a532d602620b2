from tests.seller.test_stock import clock, open_seller

__all__ = ["clock", "open_seller"]
