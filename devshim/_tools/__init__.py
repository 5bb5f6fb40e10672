"""Tools that look into a training loop. They are built on the core, which never imports them."""
