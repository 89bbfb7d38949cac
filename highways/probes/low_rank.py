def worthwhile(s,c): return False
