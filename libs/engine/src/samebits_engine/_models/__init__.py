"""Model families. Each is one file that says which layers a `config.json` stands for; `registry` lists them."""
