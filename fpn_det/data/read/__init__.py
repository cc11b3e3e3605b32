"""From the user's paths to drafts: finding the layout, and what the readers in `data/formats` share."""
