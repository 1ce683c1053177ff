"""The backbone's weights in each library's layout: reading, adapting, loading and converting."""
