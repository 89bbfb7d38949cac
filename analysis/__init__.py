"""Each study's figures and checks, and the report that is built from them."""
