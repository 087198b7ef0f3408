"""The bundled models, one package each."""
