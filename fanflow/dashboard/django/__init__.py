"""The dashboard as a Django app. Install `fanflow.dashboard.django`, and include its `urls`."""
