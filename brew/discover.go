package brew

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"strings"

	"offing/registry/upstream"
)

// anonymousToken is the Authorization value that Homebrew's bottle registry requires of anonymous clients.
const anonymousToken = "Bearer QQ=="

// probeFormula is a formula that always exists and always has a bottle.
const probeFormula = "ca-certificates"

// discoverBottleRegistry returns the bottle registry that Homebrew's API names. The signed index does not contain its
// URL, so the URL comes from an unsigned document. That is safe because every bottle is verified against a digest in
// the signed index.
func discoverBottleRegistry(api *upstream.Server) *upstream.Server {
	return api.NewDiscoveredServer(func(ctx context.Context) (string, error) {
		root, err := fetchBottleRegistryURL(ctx, api)
		if err != nil {
			// Do not wrap err, because callers would interpret a 404 as a missing bottle.
			return "", errors.New("find Homebrew's bottle registry: " + err.Error() + "; try again, or set brew.bottles")
		}
		return root, nil
	}, anonymousToken)
}

func fetchBottleRegistryURL(ctx context.Context, api *upstream.Server) (string, error) {
	resp, err := api.Get(ctx, api.BuildURL("formula/"+probeFormula+".json"), nil)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	var formula struct {
		Bottle struct {
			Stable struct {
				Root string `json:"root_url"`
			} `json:"stable"`
		} `json:"bottle"`
	}
	if err := json.UnmarshalRead(io.LimitReader(resp.Body, maxManifestSize), &formula); err != nil {
		return "", err
	}
	root, ok := strings.CutSuffix(formula.Bottle.Stable.Root+"/", "/"+corePath)
	if !ok {
		return "", fmt.Errorf("the root_url of formula %s is not a homebrew/core bottle registry", probeFormula)
	}
	return root, nil
}
