"""Invoices and credit notes: drafted from final figures, then issued and never changed."""
