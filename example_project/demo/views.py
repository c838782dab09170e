import random
import re

from django.conf import settings
from django.contrib.auth.views import LoginView
from django.http import JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from django_ratelimiter import ratelimit

QUOTES = ["Slow is smooth.", "All in good time.", "Easy does it.", "More haste, less speed."]


def home_view(request):
    return render(request, "demo/home.html", {"on_redis": bool(settings.REDIS_URL)})


class DemoLoginView(LoginView):
    template_name = "demo/home.html"
    extra_context = {"on_redis": bool(settings.REDIS_URL)}


@require_POST
@ratelimit("20/h", group="sms-by-address")
@ratelimit(
    "1/m; 5/d",
    key="sms:{mobile|phone}",
    group="sms",
    message="This number has had all its codes for now.",
)
def send_code(request):
    if len(re.findall(r"\d", request.POST.get("mobile", ""))) < 7:
        return JsonResponse({"detail": "That is not a phone number."}, status=400)
    return JsonResponse({"detail": "A real site would send the code now."})


@ratelimit("10/m", group="quotes")
async def get_quote(request):
    # `request.ratelimit` is None for an exempt client.
    remaining = request.ratelimit.remaining if request.ratelimit is not None else None
    return JsonResponse({"quote": random.choice(QUOTES), "remaining": remaining})


reports = ratelimit(
    "5/month", key="user:{user}", group="reports", message="This month's reports are used up."
)


@require_POST
@reports
def create_report(request):
    return JsonResponse({"detail": "A real site would build the report now."})


def get_usage(request):
    [monthly_usage] = reports.usage(request)
    detail = f"{monthly_usage.used} of {monthly_usage.limit} used this month."
    return JsonResponse(
        {"detail": detail, "used": monthly_usage.used, "left": monthly_usage.remaining}
    )
