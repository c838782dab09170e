from demo import views
from django.contrib import admin
from django.contrib.auth.views import LogoutView
from django.urls import path

urlpatterns = [
    path("", views.home_view, name="home"),
    path("login/", views.DemoLoginView.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("sms/", views.send_code, name="sms"),
    path("api/quote/", views.get_quote, name="quote"),
    path("api/report/", views.create_report, name="report"),
    path("api/usage/", views.get_usage, name="usage"),
    path("admin/", admin.site.urls),
]
