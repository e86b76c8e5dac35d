//! Cookies that change between two requests of one session and authenticate nobody.

use super::matches_pattern;

#[rustfmt::skip]
const ANONYMOUS_COOKIES: &[&str] = &[
    // Analytics and advertising.
    "_ga", "_ga_*", "_gid", "_gat", "_gat_*", "_gac_*", "_gcl_*", "_dc_gtm_*", "__utm*",
    "__gads", "__gpi", "__eoi", "FPLC", "_fbp", "_fbc", "_uetsid", "_uetvid", "_clck", "_clsk",
    "_hj*", "_pk_*", "_ym_*", "_ttp", "_tt_enable_cookie", "ttcsid*", "_pin_unauth", "_scid*",
    "_rdt_uuid", "__hstc", "__hssc", "__hssrc", "hubspotutk", "ajs_anonymous_id", "AMP_*", "AMCV_*", "AMCVS_*", "s_cc", "s_sq", "mp_*_mixpanel", "ph_*_posthog", "_hp2_*", "_sp_id.*",
    "_sp_ses.*", "_vwo_*", "_vis_opt_*", "optimizelyEndUserId", "_dd_s", "dtCookie", "dtPC",
    "dtSa", "rxvt", "ai_session", "__stripe_mid", "__stripe_sid",
    // Consent banners.
    "OptanonConsent", "OptanonAlertBoxClosed", "CookieConsent", "euconsent-v2",
    "cookieyes-consent",
    // CDNs, bot detection and load balancers.
    "__cf_bm", "__cflb", "_cfuvid", "cf_clearance", "_abck", "ak_bmsc", "bm_sv", "bm_sz",
    "datadome", "_px3", "_pxvid", "_pxhd", "incap_ses_*", "aws-waf-token", "AWSALB", "AWSALBCORS", "AWSALBTG",
    "AWSALBTGCORS", "AWSALBAPP-*", "AWSELB", "AWSELBCORS", "GCLB", "ARRAffinity*",
    "ApplicationGatewayAffinity*", "BIGipServer*",
    // Seawall.
    "seawall-wrote", "seawall-ticket-*",
];

/// Whether a cookie is known not to select the user that a request acts for.
pub fn is_anonymous_cookie(name: &[u8]) -> bool {
    ANONYMOUS_COOKIES.iter().any(|pattern| matches_pattern(name, pattern))
}
