"""What lies behind the figures: thresholds, mistakes, the stages that lose objects, and the page that shows them."""
