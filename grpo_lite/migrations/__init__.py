"""Opening runs that earlier releases stored. New runs never come through here, and this code must not change.

A recipe key's value in older runs is declared beside the key, in `recipe/schema.py`.
"""
