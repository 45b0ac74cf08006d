"""Gather inputs with the reference's answers, which every build is checked against."""
