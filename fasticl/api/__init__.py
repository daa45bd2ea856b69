"""What `import fasticl` offers. Nothing below this package imports it."""
