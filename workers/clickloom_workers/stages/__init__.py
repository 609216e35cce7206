"""The stages that events pass through: join, store and embed."""
