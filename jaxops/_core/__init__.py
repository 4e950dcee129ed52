"""What the subpackages share: defining an op, argument checks, reading jaxprs, tables."""
