"""What the masked-diffusion recipes, llada and flexmdm, have in common."""
