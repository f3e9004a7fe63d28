"""Couriers who take orders from stores to customers."""
