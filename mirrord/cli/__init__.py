"""mirrorctl: arguments in, text out.

It must start fast. So it loads no networking library, and a module that few commands need is
imported inside the function that uses it.
"""
