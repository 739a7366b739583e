"""Video, stills and live images from the frames that the focus loop has finished with."""
