"""Links, responses, and what one row contributes to a fit."""
