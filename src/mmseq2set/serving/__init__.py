"""The HTTP server behind `mmseq2set serve` and `mmseq2set app`: a JSON API and a web page."""
