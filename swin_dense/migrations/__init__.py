"""What earlier releases stored, brought into today's form once, on reading. It needs no torch."""
