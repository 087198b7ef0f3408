"""One HTML page that shows how a run went and where its time goes. Free of TensorFlow."""
