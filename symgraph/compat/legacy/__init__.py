"""What Theano had and symgraph needs only for the sake of old programs."""
