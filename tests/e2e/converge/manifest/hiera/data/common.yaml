app::colour: blue
