"""`raydata demo`: a tour of raydata on generated data."""
