"""What a person reads: formulas, tables, charts and the HTML report."""
