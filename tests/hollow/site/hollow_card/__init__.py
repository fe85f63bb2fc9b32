"""The part of the hollow card that lives in Python. The hollow CANN imports it when a card is opened."""
