"""The operators of models that arrive quantised, as plain arithmetic on their integers.

Each dequantises as `(codes - zero) * scale + low`, which lowering/kernel/quantised/ recognises.
"""
