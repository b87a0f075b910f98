"""Which steps can be drawn, and with what chances."""
