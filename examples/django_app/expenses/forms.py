from django import forms


class ClaimForm(forms.Form):
    lines = forms.RegexField(
        r"\A(\s*[0-9]{1,9}(\.[0-9]{1,2})? [A-Z]{3}(\r?\n|\Z))+\Z",
        strip=True,
        max_length=100_000,
        widget=forms.Textarea,
        initial="12.50 EUR\n40 USD\n7.20 EUR",
        error_messages={"invalid": "Write one expense on each line, such as 12.50 EUR."},
    )


class RateForm(forms.Form):
    currency = forms.RegexField(r"\A[A-Z]{3}\Z")
    euros = forms.DecimalField(min_value=0, max_digits=12, decimal_places=6)
