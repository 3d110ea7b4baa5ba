"""Re-ranking by locally constrained mixed diffusion (LCMD) with self-adaptive neighbourhoods.

The method is from Luo, Shen, Zhang and van den Hengel, "Shape Similarity Analysis by Self-Tuning
Locally Constrained Mixed-Diffusion" (2012). Start at paper.py, the method as published, or at
auto.py, the default. Both call the paper's four steps, which are san.py, affinity.py, mixing.py
and diffusion.py.
"""
