# The default settings, under a name for `mmseq2set benchmark`.
preset: default
