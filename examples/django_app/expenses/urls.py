from django.urls import path

from expenses import views

urlpatterns = [
    path("", views.submit),
    path("claims/<int:claim_id>/", views.progress, name="progress"),
    path("claims/<int:claim_id>/retry/", views.retry, name="retry"),
]
