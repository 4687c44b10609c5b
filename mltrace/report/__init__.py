"""Present results as text, tables, plots and HTML. The numbers come from `analysis`."""
