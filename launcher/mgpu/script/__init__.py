"""Running a user's own Keras or Horovod script on every device."""
